//! The `command` recipes of `docs/waking.md`.

use super::podman::write_file;
use crate::docs::find_doc_example;
use crate::fixture::*;

#[test]
#[ignore = "needs node"]
fn python_node_and_shell_recipes_serve_requests() {
    let directory = TestDirectory::new();
    write_file(&directory.get_path("public/index.html"), "hi");
    let recipe = find_doc_example("waking.md", "[[function]]\nname = \"python\"");
    let gateway = Gateway::start_in(&directory, &recipe, |_| {});
    for name in ["python", "node", "shell"] {
        assert_eq!(gateway.get(&format!("/function/{name}/")).get_text(), "hi", "{name}");
    }
}
