"""From a module to a functional ExportedProgram whose operators all have converters."""
