from benchmill.tasks.generation.served_driver import run_round  # noqa: F401
