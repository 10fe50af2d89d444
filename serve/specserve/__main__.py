from .cli.root import main

main(prog_name="specserve")
