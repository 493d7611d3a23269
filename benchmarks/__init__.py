"""Speed, chaos and soak runs. Each is a module to run from the checkout: see its `--help`."""
