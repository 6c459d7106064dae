"""Runs a `ModelInput` on the device, in this process or on several ranks."""
