from jaxref.cli import main

main()
