c = get_config()  # noqa: F821

c.DDPKernel.ranks = 3
c.DDPKernel.backend = "gloo"
c.DDPKernel.start_method = "fork"
c.DDPKernel.check = True
c.DDPKernel.keep_going = True
c.DDPKernel.live = False
c.DDPKernel.output_limit = "2MB"
c.DDPKernel.launcher = "local"
c.DDPKernel.hosts = ["a:4", "user@b"]
c.DDPKernel.nodes = 2
c.DDPKernel.gpus_per_node = 4
c.DDPKernel.partition = "gpu"
c.DDPKernel.time = "2:00:00"
c.DDPKernel.account = "lab"
c.DDPKernel.python = "~/env/bin/python"
c.DDPKernel.env = ["HF_TOKEN", "WANDB_*", "SEED=1"]
c.DDPKernel.address = "localhost"
c.DDPKernel.host_timeout = 10
