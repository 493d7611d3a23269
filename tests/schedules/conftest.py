from pathlib import Path

#: Reference data that is no part of the project. Where it lies beside the checkout, it is checked too.
VECTORS = Path(__file__).resolve().parents[3] / "shared" / "cron"

collect_ignore = [] if VECTORS.is_dir() else ["test_vectors.py"]
