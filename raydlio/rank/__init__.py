"""What runs inside one simulated accelerator. Nothing here needs Ray."""
