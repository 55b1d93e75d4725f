"""The graph that MLX's lowerings build."""
