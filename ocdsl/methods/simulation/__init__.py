"""The closed loop, in a generated kernel: `policies.simulate` and `controllers.drive`."""
