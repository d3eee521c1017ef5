"""Changes to the cluster."""

import tensorflow as tf
from tensorflow.python.eager import context

from tests.eager.programs.support import (
    from_both_sides,
    handle_named,
    on_cluster,
)


@on_cluster
def the_cluster_can_be_updated(on):
    """It leaves the cluster as it was."""
    whole = context.get_server_def()
    with on(0):
        kept = tf.Variable(3.0)
    with on(1):
        tf.raw_ops.AssignVariableOp(resource=handle_named("dropped"), value=1)

    @tf.function
    def f(task):
        with on(task):
            return kept.assign_add(1.0) * 2

    assert f(1).numpy() == 8
    smaller = type(whole).FromString(whole.SerializeToString())
    del next(job for job in smaller.cluster.job if job.name == "worker").tasks[1]
    context.update_server_def(smaller)
    assert not any("worker/replica:0/task:1" in name for name in context.context().devices())
    assert f(0).numpy() == 10
    context.update_server_def(whole)
    assert context.check_alive("/job:worker/replica:0/task:1")
    assert from_both_sides(on, f, 1) == [12, 14]
    with on(1):
        assert not tf.raw_ops.VarIsInitializedOp(resource=handle_named("dropped"))
