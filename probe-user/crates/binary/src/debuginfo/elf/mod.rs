//! An ELF file: its sections, its code and where that lies in the file.

mod bindings;
mod compressed;
mod linking;
mod markers;
mod relocate;
mod tls;

use std::borrow::Cow;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use bindings::Binding;
pub(crate) use bindings::DynamicSymbols;
use compressed::Unpacker;
pub use markers::Marker;
use object::elf::{ET_REL, PT_LOAD, SHF_ALLOC, SHF_EXECINSTR, SHF_TLS};
use object::read::elf::{ElfFile64, ElfSection64, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, Object, ObjectSection, SectionIndex};
use probe_common::arch::Arch;
use probe_host::error::{Error, Result};
use probe_host::notice;
use probe_host::sys::mapping::map_for_good;
use probe_host::sys::{inputs, regular_file};
pub use tls::ThreadStorage;

use crate::arch::linking::arch_of;

/// A program has dozens, and a module with one for each function some thousands.
const MAX_SECTIONS: usize = 1 << 18;

pub type File = ElfFile64<'static, LE>;
/// The names and contents of sections that bprobe has made for a file that lacks them.
pub(crate) type MadeSections = Vec<(&'static str, &'static [u8])>;
type Section<'a> = ElfSection64<'static, 'a, LE>;

/// It is mapped until the process ends, so that all that is read from it can borrow from it.
pub struct Elf {
    pub path: PathBuf,
    pub file: File,
    pub arch: Arch,
    /// Its size and time of change: tools such as dwz rewrite a file and keep its build-id. Unlike
    /// the time of modification, no user can set this one to make a file pass for another.
    pub(crate) stamp: [u64; 3],
    /// Its device and inode.
    pub identity: (u64, u64),
    /// By address.
    loaded: Vec<LoadedSection>,
    unpacker: Unpacker,
    made: OnceLock<MadeSections>,
}

/// A section that is in memory at run time.
pub struct LoadedSection {
    index: SectionIndex,
    pub name: &'static str,
    pub range: Range<u64>,
    pub is_code: bool,
    bytes: &'static [u8],
}

impl Elf {
    pub fn open(path: &Path) -> Result<&'static Self> {
        let unreadable = |cause: std::io::Error| {
            let status = if cause.kind() == ErrorKind::NotFound { 2 } else { 1 };
            Error::with_status(status, format!("can't read {}: {cause}", path.display()))
        };
        let (opened, metadata) = regular_file::open(path).map_err(|cause| match cause.kind() {
            ErrorKind::InvalidInput => not_elf(path, &cause),
            _ => unreadable(cause),
        })?;
        let unpacker = Unpacker::new(metadata.size());
        let bytes =
            map_for_good(&opened).and_then(|bytes| unpacker.file(bytes)).map_err(unreadable)?;
        let stamp = [
            metadata.size(),
            metadata.ctime().cast_unsigned(),
            metadata.ctime_nsec().cast_unsigned(),
        ];
        Self::parse(bytes, path, stamp, inputs::identity(&metadata), unpacker)
    }

    /// An image that exists only in memory, such as the vDSO.
    pub fn in_memory(name: &Path, bytes: Vec<u8>) -> Result<&'static Self> {
        Self::parse(bytes.leak(), name, [0; 3], (0, 0), Unpacker::new(0))
    }

    /// MiniDebugInfo: the symbols of a stripped file, as a compressed ELF file within it.
    pub(crate) fn mini_debug_info(&self) -> Option<&'static Self> {
        let packed = Some(self.section_data(".gnu_debugdata")).filter(|it| !it.is_empty())?;
        let bytes = self.unpacker.file(packed).ok()?;
        Self::parse(bytes, &self.path, self.stamp, self.identity, Unpacker::new(0)).ok()
    }

    fn parse(
        bytes: &'static [u8],
        path: &Path,
        stamp: [u64; 3],
        identity: (u64, u64),
        unpacker: Unpacker,
    ) -> Result<&'static Self> {
        let file = File::parse(bytes).map_err(|cause| not_elf(path, &cause))?;
        if file.elf_section_table().len() > MAX_SECTIONS {
            return Err(not_elf(path, &format_args!("it has more than {MAX_SECTIONS} sections")));
        }
        let machine = file.architecture();
        let arch = arch_of(machine)
            .ok_or_else(|| not_elf(path, &format_args!("it is for {machine:?}")))?;
        let path = path.to_owned();
        let loaded = loaded_sections(&file);
        Ok(Box::leak(Box::new(Self {
            path,
            file,
            arch,
            stamp,
            identity,
            loaded,
            unpacker,
            made: OnceLock::new(),
        })))
    }

    pub fn build_id(&self) -> Option<&'static [u8]> {
        self.file.build_id().ok().flatten()
    }

    /// A kernel module: its sections have no addresses until it is loaded.
    pub fn is_relocatable(&self) -> bool {
        is_relocatable(&self.file)
    }

    pub fn is_go(&self) -> bool {
        self.section_named(".go.buildinfo").is_some()
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.section_size(name) > 0
    }

    /// What the section takes up in the file.
    pub fn section_size(&self, name: &str) -> u64 {
        self.section(name).and_then(|section| section.file_range()).map_or(0, |(_, size)| size)
    }

    /// Only [`Self::section_data`] sees them.
    pub(crate) fn add_made_sections(&self, sections: MadeSections) {
        self.made.get_or_init(|| sections);
    }

    pub(crate) fn has_made_sections(&self) -> bool {
        self.made.get().is_some()
    }

    /// A section's content, unpacked and relocated. Each call does that work anew.
    pub fn section_data(&self, name: &str) -> &'static [u8] {
        if let Some((_, bytes)) = self.made.get().into_iter().flatten().find(|it| it.0 == name) {
            return bytes;
        }
        let Some(section) = self.section(name) else { return &[] };
        match self.read_section(&section) {
            Ok(Cow::Borrowed(bytes)) => bytes,
            Ok(Cow::Owned(bytes)) => bytes.leak(),
            Err(cause) => {
                notice::warn(format_args!(
                    "{name} of {} is left out: {cause}",
                    self.path.display()
                ));
                &[]
            }
        }
    }

    /// The older way to compress DWARF renames `.debug_info` to `.zdebug_info`, and so on.
    fn section(&self, name: &str) -> Option<Section<'_>> {
        let renamed =
            || self.file.section_by_name(&format!(".zdebug_{}", name.strip_prefix(".debug_")?));
        self.file.section_by_name(name).or_else(renamed)
    }

    fn read_section(
        &self,
        section: &Section<'_>,
    ) -> Result<Cow<'static, [u8]>, Box<dyn std::error::Error>> {
        let mut bytes = self.unpacker.section(section.compressed_data()?)?;
        if self.is_relocatable() {
            relocate::apply(self, section, &mut bytes);
        }
        Ok(bytes)
    }

    pub fn section_at(&self, address: u64) -> Option<&LoadedSection> {
        let before = self.loaded.partition_point(|section| section.range.start <= address);
        self.loaded[..before].last().filter(|section| section.range.contains(&address))
    }

    pub fn section_named(&self, name: &str) -> Option<&LoadedSection> {
        self.loaded.iter().find(|section| section.name == name)
    }

    /// What to add to the value of a symbol in that section to get its address.
    pub(crate) fn symbol_base(&self, section: SectionIndex) -> u64 {
        if !self.is_relocatable() {
            return 0;
        }
        // Made-up addresses rise with the index.
        let at = self.loaded.binary_search_by_key(&section.0, |loaded| loaded.index.0);
        at.map_or(0, |at| self.loaded[at].range.start)
    }

    /// The bytes that the file has for these addresses.
    pub fn bytes(&self, range: &Range<u64>) -> Option<&'static [u8]> {
        let section = self.section_at(range.start)?;
        let offset = |address: u64| usize::try_from(address.checked_sub(section.range.start)?).ok();
        section.bytes.get(offset(range.start)?..offset(range.end)?)
    }

    /// The 8 bytes at an address, as they are before the loader has run.
    pub fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(self.bytes(&(address..address.checked_add(8)?))?.try_into().ok()?))
    }

    /// The section of PLT stubs that holds this address.
    pub fn plt_at(&self, address: u64) -> Option<&LoadedSection> {
        self.section_at(address).filter(|section| section.is_code && section.name.contains("plt"))
    }

    /// The file offset of the byte at this address.
    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.segments().find_map(|segment| {
            let within = address
                .checked_sub(segment.p_vaddr(LE))
                .filter(|within| *within < segment.p_filesz(LE))?;
            segment.p_offset(LE).checked_add(within)
        })
    }

    /// The address of the byte at this file offset.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments().find_map(|segment| {
            let within = offset
                .checked_sub(segment.p_offset(LE))
                .filter(|within| *within < segment.p_filesz(LE))?;
            segment.p_vaddr(LE).checked_add(within)
        })
    }

    fn segments(&self) -> impl Iterator<Item = &'static object::elf::ProgramHeader64<LE>> {
        self.file.elf_program_headers().iter().filter(|segment| segment.p_type(LE) == PT_LOAD)
    }
}

fn not_elf(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::request(format!(
        "{} is not a 64-bit ELF file for {} ({cause})",
        path.display(),
        Arch::ALL.map(|arch| arch.to_string()).join(" or ")
    ))
    .hint("name a compiled program, a library or a kernel module")
}

fn is_relocatable(file: &File) -> bool {
    file.elf_header().e_type(LE) == ET_REL
}

fn loaded_sections(file: &File) -> Vec<LoadedSection> {
    let has = |section: &Section<'_>, flag: u32| {
        section.elf_section_header().sh_flags(LE) & u64::from(flag) != 0
    };
    let loaded =
        file.sections().filter(|section| has(section, SHF_ALLOC) && !has(section, SHF_TLS));
    let mut loaded: Vec<_> = (1u64..)
        .zip(loaded)
        .map(|(ordinal, section)| {
            // Made-up addresses keep a module's sections apart; the low half is what `nm` prints.
            let start = if is_relocatable(file) { ordinal << 32 } else { section.address() };
            LoadedSection {
                index: section.index(),
                name: section.name().unwrap_or_default(),
                range: start..start.saturating_add(section.size()),
                is_code: has(&section, SHF_EXECINSTR),
                bytes: section.data().unwrap_or_default(),
            }
        })
        // An empty one may have an address within another.
        .filter(|section| is_relocatable(file) || !section.range.is_empty())
        .collect();
    loaded.sort_by_key(|section| section.range.start);
    loaded
}
