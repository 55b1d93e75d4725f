"""The graph that Core AI's lowerings build."""
