"""Where beats keep their shared state: three stores behind one interface, none of which knows any policy."""
