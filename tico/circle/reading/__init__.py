"""From a file to a Model. The file may be damaged or hostile."""
