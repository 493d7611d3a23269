"""The worker: its two blueprints, and the way of a delivery from the broker to a pool and back."""
