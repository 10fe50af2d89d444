"""On a GPU, vLLM schedules each step while the last one runs. Its CPU platform turns that off, and this keeps it on."""


def install():
    from vllm.platforms.cpu import CpuPlatform

    adapt = CpuPlatform.check_and_update_config

    def keeping_the_schedule(config):
        is_asynchronous = config.scheduler_config.async_scheduling
        adapt(config)
        config.scheduler_config.async_scheduling = is_asynchronous

    CpuPlatform.check_and_update_config = staticmethod(keeping_the_schedule)
