from hvrun._frontends.horovod_run import run
