//! Each source of configuration, as people write it.

use testbed::clouds::openstack::{EMPTY_REGION, OpenStack, REGION, account::*};

use super::{Desk, LOGIN, bare, password_conf, with_conf, with_config, with_file};
use crate::scene::assert_mentions;

/// An entry of `clouds.yaml`, with `more` under its `auth`.
fn entry(front: &OpenStack, name: &str, more: &str) -> String {
    format!(
        "  {name}:
    region_name: {REGION}
    identity_api_version: 3
    auth:
      auth_url: {}
      username: {USER_NAME}
      user_domain_name: {USER_DOMAIN_NAME}
      project_name: {PROJECT_NAME}
      project_domain_id: {PROJECT_DOMAIN_ID}
      {more}
",
        front.auth_url()
    )
}

/// A `clouds.yaml` in which only `ours` has the right password.
fn two_entries(front: &OpenStack) -> String {
    let ours = entry(front, "ours", &format!("password: {PASSWORD}"));
    format!("clouds:\n{}{ours}", entry(front, "other", "password: no"))
}

#[tokio::test]
async fn cloud_conf_is_read_whatever_its_case_quotes_comments_and_line_ends() {
    let desk = Desk::new().await;
    desk.front.set_password("p#ss; \"w\\rd\" ");
    let text = format!(
        r#"; written by hand
[GLOBAL]   # the only one
Auth-URL="{}/"
	REGION = {REGION} ; not the first in the catalog
user-id=somebody-else
User-Id={USER_ID}
tenant-id = \
{PROJECT_ID}
password = "p#ss; \"w\\rd\" "
an-option-of-next-year

[BlockStorage]
password = not this one"#,
        desk.front.auth_url().strip_suffix("/v3").unwrap()
    );
    let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    desk.assert_reads_the_cloud(with_conf(text)).await;
    desk.assert_reads_the_cloud(with_conf(from_windows)).await;
}

#[tokio::test]
async fn a_later_file_overrides_an_earlier_one_and_both_override_the_environment() {
    let desk = Desk::new().await;
    let stale = bare().env("OS_AUTH_URL", "http://127.0.0.1:1");
    let first = with_config(stale, "first.conf", password_conf(&desk.front, "old"));
    let both = with_config(
        first,
        "second.conf",
        format!("[Global]\npassword={PASSWORD}"),
    );
    desk.assert_reads_the_cloud(both).await;
}

#[tokio::test]
async fn the_drivers_own_variable_names_the_file() {
    let desk = Desk::new().await;
    let program = with_file(bare(), "its.conf", password_conf(&desk.front, PASSWORD));
    (desk.assert_reads_the_cloud(program.env("CLOUD_CONFIG", "its.conf"))).await;
}

#[tokio::test]
async fn cloud_conf_can_point_to_a_clouds_yaml_and_overrides_it() {
    let desk = Desk::new().await;
    let yaml = two_entries(&desk.front).replace(REGION, EMPTY_REGION);
    let conf = format!("[Global]\nuse-clouds\nclouds-file=a.yaml\ncloud=ours\nregion={REGION}");
    (desk.assert_reads_the_cloud(with_file(with_conf(conf), "a.yaml", yaml))).await;
}

#[tokio::test]
async fn clouds_yaml_is_found_as_openstacks_clients_find_it() {
    let desk = Desk::new().await;
    let yaml = two_entries(&desk.front);
    for program in [
        with_config(bare(), "given.yml", yaml.replace('\n', "\r\n")),
        with_file(bare(), "clouds.yaml", &yaml),
        with_file(bare(), ".config/openstack/clouds.yaml", &yaml),
        with_file(bare(), "named", &yaml).env("OS_CLIENT_CONFIG_FILE", "named"),
    ] {
        (desk.assert_reads_the_cloud(program.env("OS_CLOUD", "ours"))).await;
    }
}

#[tokio::test]
async fn the_profile_and_the_region_beat_the_environment_and_the_file() {
    let desk = Desk::new().await;
    let yaml = two_entries(&desk.front).replace(REGION, EMPTY_REGION);
    let program = with_file(bare(), "clouds.yaml", yaml).env("OS_CLOUD", "other");
    let flags = |profile| ["--profile", profile, "--region", REGION];
    (desk.assert_reads_the_cloud(program.clone().args(flags("ours")))).await;
    assert_mentions(
        &desk.ask(program.args(flags("typo"))).await,
        "it has no cloud typo",
    );
    let conf = with_conf(password_conf(&desk.front, PASSWORD)).args(flags("ours"));
    assert_mentions(&desk.ask(conf).await, "can only name one clouds.yaml");

    let yaml = format!("clouds:\n{}", entry(&desk.front, "ours", ""));
    let program = with_file(bare(), "clouds.yaml", yaml)
        .env("OS_PASSWORD", PASSWORD)
        .args(flags("ours"));
    desk.assert_reads_the_cloud(program.clone()).await;
    let of_another_cloud = program.env("OS_AUTH_URL", "http://127.0.0.1:1/v3");
    assert_mentions(&desk.ask(of_another_cloud).await, "password");
}

#[tokio::test]
async fn a_password_may_be_kept_apart_from_clouds_yaml_or_look_like_a_number() {
    let desk = Desk::new().await;
    desk.front.set_password("0077.50");
    let with_entry = |more| {
        let yaml = format!("clouds:\n{}", entry(&desk.front, "only", more));
        with_config(bare(), "clouds.yaml", yaml)
    };
    let secure = "clouds: {only: {auth: {password: '0077.50'}}}";
    for program in [
        with_entry("password: 0077.50"),
        with_entry("").env("OS_PASSWORD", "0077.50"),
        with_file(with_entry("password: old"), "secure.yaml", secure),
    ] {
        desk.assert_reads_the_cloud(program).await;
    }
}

#[tokio::test]
async fn the_variables_of_an_openrc_file_are_enough() {
    let desk = Desk::new().await;
    let program = bare()
        .env("OS_AUTH_URL", desk.front.auth_url())
        .env("OS_REGION_NAME", REGION)
        .env("OS_INTERFACE", "internal")
        .env("OS_USERNAME", USER_NAME)
        .env("OS_USER_DOMAIN_NAME", USER_DOMAIN_NAME)
        .env("OS_PASSWORD", PASSWORD)
        .env("OS_PROJECT_NAME", PROJECT_NAME)
        .env("OS_PROJECT_DOMAIN_ID", PROJECT_DOMAIN_ID)
        .env("OS_PROJECT_ID", "");
    desk.assert_reads_the_cloud(program).await;
    assert_eq!(desk.front.exchanges("/public/").len(), 0);
}

#[tokio::test]
async fn a_bad_file_is_named_with_its_cause_and_never_quoted() {
    let desk = Desk::new().await;
    let good = password_conf(&desk.front, PASSWORD);
    let and = |line: &str| with_conf(format!("{good}{line}"));
    let yaml = |text: String| with_config(bare(), "clouds.yaml", text);
    let two = two_entries(&desk.front);
    #[rustfmt::skip]
    let cases = [
        (bare().args(["--cloud-config", "absent"]), "absent: No such file"),
        (with_conf(""), "cloud.conf: it has no [Global] section"),
        (with_conf(b"\xff\xfe[\0"), "cloud.conf: it is not UTF-8"),
        (and(&format!("password = \"{PASSWORD}")), "cloud.conf: line 7: a double quote is not closed"),
        (and(&format!("use-clouds = {PASSWORD}")), "line 7: use-clouds must be true or false"),
        (and("password ="), "no password or application credential secret"),
        (and("user-id =\nusername = somebody"), "a user name needs a domain"),
        (and("auth-url = keystone:5000"), "not an http or https URL"),
        (and("auth-url = http://127.0.0.1:1/v2.0"), "only v3 is supported"),
        (and("os-endpoint-type = private"), "must be public, internal or admin"),
        (and("ca-file = cloud.conf"), "holds no PEM certificate"),
        (and("[Global \"west\"]"), "[Global \"west\"]: no auth URL is set"),
        (yaml(format!("clouds:\n  a:\n    verify: {PASSWORD}")), "clouds.yaml: line 3: it is not valid YAML"),
        (yaml(two.clone()), "it has several clouds: set OS_CLOUD"),
        (yaml(two).env("OS_CLOUD", "third"), "it has no cloud third"),
    ];
    for (program, cause) in cases {
        assert_mentions(&desk.ask(program).await, cause);
    }
    assert_eq!(desk.front.exchanges(LOGIN).len(), 0);
}

#[tokio::test]
async fn a_region_or_project_that_is_missing_or_wrong_is_named() {
    let desk = Desk::new().await;
    let good = password_conf(&desk.front, PASSWORD);
    for (line, cause) in [
        ("region =", "the catalog has several regions"),
        ("region = Mars", "no public compute endpoint in Mars"),
        (
            "region = RegionTwo",
            "check the ID, the account and the region",
        ),
        ("tenant-id =", "the token has no catalog: set a project"),
    ] {
        assert_mentions(&desk.ask(with_conf(format!("{good}{line}"))).await, cause);
    }
}

#[tokio::test]
async fn another_clouds_variables_do_not_displace_a_complete_entry() {
    let desk = Desk::new().await;
    let program = with_config(bare(), "clouds.yaml", two_entries(&desk.front))
        .env("OS_CLOUD", "ours")
        .env("OS_APPLICATION_CREDENTIAL_ID", "elsewhere")
        .env("OS_APPLICATION_CREDENTIAL_SECRET", "elsewhere")
        .env("OS_USER_ID", "elsewhere")
        .env("OS_PROJECT_ID", "elsewhere");
    desk.assert_reads_the_cloud(program).await;
}
