from mlxpool.cli import main

main(prog_name="mlxpool")
