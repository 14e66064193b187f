from jaxref_training.cli import main

main()
