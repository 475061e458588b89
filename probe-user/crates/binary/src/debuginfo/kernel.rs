//! The kernel and its modules as binaries: which files are theirs.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};

use object::LittleEndian as LE;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;
use probe_host::error::{Error, Result};
use probe_host::sys::{has_btf, modules};

use super::binary::{Binary, Role};
use super::elf::Elf;
use super::search::Search;

pub struct Kernel {
    pub vmlinux: &'static Binary,
    folders: Vec<PathBuf>,
    prefers_btf: bool,
    loaded: OnceCell<Vec<&'static Binary>>,
    /// The installed modules' paths below the release's folder.
    installed: OnceCell<Vec<PathBuf>>,
}

pub fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

impl Kernel {
    /// The running kernel, or the one whose debug file is given. With `prefers_btf`, nothing is
    /// downloaded for the parts of it that have BTF.
    pub fn open(file: Option<&Path>, folders: &[PathBuf], prefers_btf: bool) -> Result<Self> {
        let running = fs::read("/sys/kernel/notes").ok().and_then(build_id_in);
        let image = file.map(Elf::open).transpose()?;
        let release = release();
        let candidates = [
            format!("/usr/lib/debug/boot/vmlinux-{release}"),
            format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
            format!("/usr/lib/debug/usr/lib/modules/{release}/vmlinux"),
            format!("/boot/vmlinux-{release}"),
            format!("/lib/modules/{release}/build/vmlinux"),
            format!("/lib/modules/{release}/vmlinux"),
        ];
        let given = folders.iter().flat_map(|folder| {
            [
                folder.join(format!("vmlinux-{release}")),
                folder.join(format!("boot/vmlinux-{release}")),
            ]
        });
        let search = Search {
            build_id: if image.is_some() { None } else { running },
            path: file.unwrap_or(Path::new("vmlinux")).to_owned(),
            root: None,
            folders: folders.to_vec(),
            candidates: given.chain(candidates.map(PathBuf::from)).collect(),
            may_download: !(prefers_btf && has_btf("vmlinux")),
        };
        let is_running = image.is_none_or(|image| running.is_some() && image.build_id() == running);
        let vmlinux = Binary::new(Role::Kernel { is_running }, "vmlinux".into(), image, search);
        Ok(Self {
            vmlinux,
            folders: folders.to_vec(),
            prefers_btf,
            loaded: OnceCell::new(),
            installed: OnceCell::new(),
        })
    }

    pub fn is_running(&self) -> bool {
        matches!(self.vmlinux.role, Role::Kernel { is_running: true })
    }

    pub fn loaded_modules(&self) -> &[&'static Binary] {
        self.loaded.get_or_init(|| {
            let listed = if self.is_running() { modules::listing() } else { String::new() };
            listed
                .lines()
                .filter_map(|line| line.split(' ').next())
                .map(|name| self.new_module(name, None, false))
                .collect()
        })
    }

    /// A module by its name or its file, loaded or not.
    pub fn module(&self, name_or_path: &str) -> Result<&'static Binary> {
        let name = module_name(Path::new(name_or_path));
        if name_or_path.contains('/') || name_or_path.contains(".ko") {
            let image = Elf::open(Path::new(name_or_path))?;
            let info = image.section_data(".modinfo").split(|byte| *byte == 0);
            let own_name =
                info.filter_map(|entry| str::from_utf8(entry).ok()?.strip_prefix("name=")).next();
            let name = own_name.map_or(name, |name| name.replace('-', "_"));
            return Ok(self.new_module(&name, Some(image), true));
        }
        if self.loaded_modules().iter().any(|module| module.name == name) {
            return Ok(self.new_module(&name, None, true));
        }
        let Some(path) = self.installed_path(&name) else {
            let error = Error::request(format!("no kernel module `{name}` is loaded or installed"));
            return Err(error
                .suggest(&name, self.installed().iter().map(|path| module_name(path)))
                .hint("a module that is built in needs no -m"));
        };
        Ok(self.new_module(&name, Some(Elf::open(&modules_folder().join(path))?), true))
    }

    fn new_module(
        &self,
        name: &str,
        image: Option<&'static Elf>,
        may_download: bool,
    ) -> &'static Binary {
        let running = modules::build_id_note(name).and_then(build_id_in);
        let is_loaded = self.is_running()
            && modules::is_loaded(name)
            && image.is_none_or(|image| image.build_id() == running);
        let mut candidates = Vec::new();
        let mut path = PathBuf::from(format!("{name}.ko"));
        if let Some(installed) = self.installed_path(name) {
            let unpacked = if installed.extension().is_some_and(|last| last == "ko") {
                installed.to_owned()
            } else {
                installed.with_extension("")
            };
            path = modules_folder().join(&unpacked);
            for debug in ["/usr/lib/debug/lib/modules", "/usr/lib/debug/usr/lib/modules"] {
                let file = Path::new(debug).join(release()).join(&unpacked);
                candidates.extend([file.with_added_extension("debug"), file]);
            }
            // A module that was built here may have kept its DWARF. Unpacking all to see would be slow.
            candidates.extend((unpacked == installed && image.is_none()).then(|| path.clone()));
        }
        let search = Search {
            build_id: running.filter(|_| is_loaded),
            path,
            root: None,
            folders: self.folders.clone(),
            candidates,
            may_download: may_download && !(self.prefers_btf && has_btf(name)),
        };
        Binary::new(
            Role::Module { kernel: self.vmlinux, is_loaded },
            name.to_owned(),
            image,
            search,
        )
    }

    fn installed(&self) -> &[PathBuf] {
        self.installed.get_or_init(|| {
            let listed =
                fs::read_to_string(modules_folder().join("modules.dep")).unwrap_or_default();
            listed.lines().filter_map(|line| Some(PathBuf::from(line.split_once(':')?.0))).collect()
        })
    }

    fn installed_path(&self, name: &str) -> Option<&Path> {
        self.installed().iter().map(PathBuf::as_path).find(|path| module_name(path) == name)
    }
}

fn modules_folder() -> PathBuf {
    Path::new("/lib/modules").join(release())
}

/// The kernel spells a module's name with underscores, whatever its file has.
fn module_name(path: &Path) -> String {
    path.file_prefix().unwrap_or_default().to_string_lossy().replace('-', "_")
}

fn build_id_in(notes: Vec<u8>) -> Option<&'static [u8]> {
    let notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, notes.leak()).ok()?;
    notes
        .map_while(Result::ok)
        .find(|note| note.name() == ELF_NOTE_GNU && note.n_type(LE) == NT_GNU_BUILD_ID)
        .map(|note| note.desc())
}
