"""What users say about a compile: settings, devices, types and inputs."""
