from gta_server.cli.main import main

main(prog_name="gta")
