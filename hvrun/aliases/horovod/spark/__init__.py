from hvrun._frontends.horovod_run import run_on_spark as run
