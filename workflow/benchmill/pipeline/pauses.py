from benchmill.runner.pauses import active_time, pausing

__all__ = ["active_time", "pausing"]
