"""Core AI's assets: built, compiled and stored."""
