from benchmill.report.advice import speed_text as evidence_of

__all__ = ["evidence_of"]
