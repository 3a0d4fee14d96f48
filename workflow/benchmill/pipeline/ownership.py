from benchmill.plan.ownership import require_own_folder

__all__ = ["require_own_folder"]
