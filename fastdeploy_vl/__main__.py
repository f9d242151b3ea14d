from fastdeploy_vl.cli.main import main

main()
