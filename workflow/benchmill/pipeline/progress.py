from benchmill.plan.progress import STAGES, progress_of

__all__ = ["STAGES", "progress_of"]
