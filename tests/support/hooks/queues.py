def vllms_own(process, scratch):
    """First come, first served."""
    if process == "engine":
        from keyturn.engine import plugins

        register = plugins.register_backend  # which each of vLLM's processes calls

        def with_its_queue():
            from keyturn.engine.fair_queue import FairScheduler
            from keyturn.engine.scheduler import Scheduler

            Scheduler.__bases__ = FairScheduler.__bases__
            register()

        plugins.register_backend = with_its_queue
