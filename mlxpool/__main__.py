from mlxpool.tools.cli import main

main(prog_name="mlxpool")
