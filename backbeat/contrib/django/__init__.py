"""Django needs no import from here: setting DJANGO_SETTINGS_MODULE is enough."""
