"""Recording a function of tensors once, and replaying it without Python. Updates and acting both use it."""
