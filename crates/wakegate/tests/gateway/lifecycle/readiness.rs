//! What readiness probes send, and how a failed one is reported.

use std::io::BufRead;

use tonic::transport::{Server, server::TcpIncoming};
use tonic_health::ServingStatus::{NotServing, Serving};

use super::*;
use crate::fixture::forwarding::bind_listener;

const DJANGO_APP: &str = r#"
import sys
from django.conf import settings
from django.core.management import execute_from_command_line
from django.http import HttpResponse
from django.urls import path

settings.configure(ALLOWED_HOSTS=["shop.test"], ROOT_URLCONF=__name__, SECRET_KEY="test",
                   MIDDLEWARE=["django.middleware.common.CommonMiddleware"])
urlpatterns = [path("healthz", lambda request: HttpResponse("ok"))]
execute_from_command_line(sys.argv)
"#;

#[test]
#[ignore = "needs python3-django"]
fn django_with_allowed_hosts_becomes_ready() {
    for (host_config, host) in [
        ("routes = ['/shop', 'shop.test']", "Host: shop.test"),
        ("routes = 'public.test'\nupstream_host = 'shop.test'", "Host: public.test"),
    ] {
        let directory = TestDirectory::new();
        directory.write("shop.py", DJANGO_APP);
        let config = format!(
            "[[function]]\nname = 'app'\n{host_config}\nready_path = '/healthz'\n\
             command = ['/usr/bin/python3', 'shop.py', 'runserver', '--noreload', '{{port}}']"
        );
        let gateway = Gateway::start_in(&directory, &config, |_| {});
        assert_eq!(gateway.send_request("GET /healthz", &[host]).get_text(), "ok");
    }
}

#[test]
fn timed_out_wake_reports_the_last_probe() {
    let address = start_scripted_upstream(|_, mut connection| {
        let lines = connection.get_reader().lines().map_while(Result::ok);
        lines.take_while(|line| !line.is_empty()).for_each(drop);
        connection.write("HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n");
    });
    let settings = "start = ['true']\nstop = ['true']\nready_path = '/healthz?token=secret'\nwake_timeout = '3s'";
    let config =
        build_upstream_config(address, settings).replace("routes = '/'", "routes = 'shop.test'");
    let gateway = Gateway::start(&config);
    assert_eq!(gateway.send_request("GET /", &["Host: shop.test"]).status, 503);
    let error = wait_for_wake_error(&gateway);
    assert!(error.ends_with("GET /healthz (Host: shop.test), returned status 400"), "{error}");
}

#[test]
fn timed_out_wake_reports_that_start_did_not_exit() {
    let backend = StartStopBackend::new();
    backend.directory.write("start", "exec sleep 600");
    let gateway = backend.start_gateway("wake_timeout = '500ms'");
    assert_eq!(gateway.get("/").get_problem_type(), "wake-failed");
    assert!(wait_for_wake_error(&gateway).contains("`start` did not exit"));
}

#[tokio::test(flavor = "multi_thread")]
async fn grpc_function_is_ready_when_its_health_check_reports_serving() {
    let (listener, upstream) = bind_listener().await;
    let (reporter, service) = tonic_health::server::health_reporter();
    tokio::spawn(
        Server::builder().add_service(service).serve_with_incoming(TcpIncoming::from(listener)),
    );
    reporter.set_service_status("loading", NotServing).await;
    reporter.set_service_status("shop", Serving).await;
    for (query, expected_error) in [
        ("", None),
        ("?service=shop", None),
        ("?service=loading", Some("returned NOT_SERVING")),
        ("?service=unknown", Some("returned grpc-status 5")),
    ] {
        let settings = format!(
            "protocol = 'http2'\nidle_timeout = '1m'\nwake_timeout = '2s'\nready_path = '/grpc.health.v1.Health/Check{query}'"
        );
        let gateway = Gateway::start(&build_upstream_config(upstream, &settings));
        assert_eq!(gateway.get("/").status == 503, expected_error.is_some(), "{query}");
        if let Some(expected_error) = expected_error {
            assert!(wait_for_wake_error(&gateway).ends_with(expected_error), "{query}");
        }
    }
}
