"""The dashboard: pages rendered on the server, which fetch nothing from elsewhere."""
