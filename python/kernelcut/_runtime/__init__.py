"""What every op shares at run time: routing, devices, switches, recording and the manifest."""
