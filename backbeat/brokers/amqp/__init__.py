"""RabbitMQ: confirmed sends, delays without a plug-in, and a prefetch that follows the pool."""
