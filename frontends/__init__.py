"""Ways to an ExportedProgram other than torch.export."""
