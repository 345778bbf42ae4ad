"""Training and what surrounds it: planning, data, converting and reinforcement learning."""
