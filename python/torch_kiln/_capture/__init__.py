"""From a module, TorchScript or an exported program to a `Program`."""
