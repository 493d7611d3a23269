from backbeat.awaiting import run_to_end

__all__ = ["run_to_end"]
