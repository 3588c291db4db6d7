from tico_cli import main

main(prog_name="tt-export")
