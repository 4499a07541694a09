from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from psbench.cluster.topology import Roles, with_servers
from psbench.errors import CannotRunError, PsbenchError
from psbench.tables.keys import slices


@pytest.mark.parametrize(
    ("nodes", "servers", "server_nodes", "expected"),
    [
        ([range(8)], None, None, Roles((0, 1, 2, 3, 4, 5), (6, 7))),
        ([range(2)], None, None, Roles((0,), (1,))),
        ([[0, 2, 4, 6], [1, 3, 5, 7]], None, None, Roles((0, 1, 2, 3, 4, 5), (6, 7))),
        ([[0, 1, 2], [3, 4]], 3, None, Roles((0, 1), (2, 3, 4))),
        ([[0, 1], [2, 3], [4, 5]], None, 1, Roles((0, 1, 2, 3), (4, 5))),
        ([[0, 1], [2, 3], [4, 5]], 2, 2, Roles((0, 1), (3, 5))),
    ],
)
def test_where_servers_go(nodes, servers, server_nodes, expected):
    assert with_servers(nodes, servers, server_nodes) == expected


@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=5), servers=st.integers(1, 12))
def test_every_rank_has_one_role_or_there_is_a_reason(sizes, servers):
    nodes = [range(part.start, part.stop) for part in slices(sizes)]
    if servers >= sum(sizes):
        with pytest.raises(CannotRunError, match=r"--servers|2 ranks or more"):
            with_servers(nodes, servers, None)
    else:
        roles = with_servers(nodes, servers, None)
        assert sorted(roles.workers + roles.servers) == list(range(sum(sizes)))
        assert len(roles.servers) == servers


@pytest.mark.parametrize("spin", [True, False])
def test_a_stall_says_what_was_awaited(cluster, spin):
    with pytest.raises(PsbenchError, match=r"for the reply, .*--timeout"):
        replace(cluster.everyone.waiter, spin=spin, idle=False, timeout_s=0.01).until(
            lambda: False, "the reply"
        )
