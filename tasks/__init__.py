"""Using a loaded model. Nothing here needs the code that lowers one."""
