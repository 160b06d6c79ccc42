"""What Ray's AWS provider derives from cluster.yaml, with every boto3 object mocked."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import yaml

CLUSTER_FILE = Path(__file__).parents[2] / "cluster.yaml"


@pytest.fixture
def bootstrap_cluster(monkeypatch):
    """Return a function from a config to the derived config and the ingress rules that Ray adds."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setattr("boto3.Session.__init__", MagicMock(side_effect=AssertionError("boto3 is not mocked")))
    from ray.autoscaler._private.aws import config as aws

    # A default VPC's subnet, which assigns public addresses unless the instance refuses them.
    subnet = SimpleNamespace(
        subnet_id="subnet-REPLACE", vpc_id="vpc", state="available", availability_zone="a", map_public_ip_on_launch=True
    )
    group = MagicMock(id="sg-REPLACE", vpc_id="vpc", group_name="ray-autoscaler-autonode", ip_permissions=[])
    ec2 = MagicMock()
    ec2.subnets.all.return_value = ec2.subnets.filter.return_value = [subnet]
    ec2.security_groups.filter.return_value = [group]
    monkeypatch.setattr(aws, "resource_cache", lambda *_, **__: ec2)
    monkeypatch.setattr(aws, "_configure_iam_role", lambda config: config)
    monkeypatch.setattr(aws, "_configure_key_pair", lambda config: config | {"auth": {"ssh_private_key": "unused"}})

    def bootstrap(config):
        derived = aws.bootstrap_aws(config)
        return derived, [rule for call in group.authorize_ingress.mock_calls for rule in call.kwargs["IpPermissions"]]

    return bootstrap


def test_ray_adds_no_ingress_rule_or_public_address(bootstrap_cluster):
    derived, rules = bootstrap_cluster(yaml.safe_load(CLUSTER_FILE.read_text()))
    assert rules == []
    for node_type in derived["available_node_types"].values():
        node_config = node_type["node_config"]
        assert (node_config["SecurityGroupIds"], node_config["ImageId"]) == (["sg-REPLACE"], "ami-REPLACE")
        assert [interface["AssociatePublicIpAddress"] for interface in node_config["NetworkInterfaces"]] == [False]


def test_the_mock_detects_the_rule_that_ray_adds_without_a_security_group(bootstrap_cluster):
    config = yaml.safe_load(CLUSTER_FILE.read_text())
    del config["available_node_types"]["cpu_worker"]["node_config"]["NetworkInterfaces"]
    assert [{"CidrIp": "0.0.0.0/0"}] in [rule.get("IpRanges") for rule in bootstrap_cluster(config)[1]]
