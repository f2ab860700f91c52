from jaxdip.cli.main import main

main()
