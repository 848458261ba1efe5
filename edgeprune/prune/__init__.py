"""Which channels, blocks and weights can go, which should, and their removal. Nothing here sees a device."""
