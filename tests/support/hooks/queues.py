def vllms_own(process, scratch):
    """First come, first served."""
    if process == "engine":
        from keyturn.engine import launch

        options = launch.engine_options

        def with_its_queue(*arguments):
            from keyturn.engine.fair_queue import FairScheduler
            from keyturn.engine.scheduler import Scheduler

            Scheduler.__bases__ = FairScheduler.__bases__
            return options(*arguments)

        launch.engine_options = with_its_queue
