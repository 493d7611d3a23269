"""Brokers, through kombu. This is the only package that knows kombu's insides."""
