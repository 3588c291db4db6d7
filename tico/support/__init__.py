"""What any program needs and no stage owns: files, the terminal, arguments and memory."""
