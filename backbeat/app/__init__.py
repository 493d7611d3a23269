"""The App, its tasks, and running one of them."""
