class FleetSettings:
    """Remote control, events and workflows"""
