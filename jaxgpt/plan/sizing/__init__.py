"""How fast a shape runs, and which nearby shapes would suit the hardware better."""
